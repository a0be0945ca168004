"""Write a grid's result files."""

from pathlib import Path
from typing import TYPE_CHECKING

import lpaa
from lpaa.bench.grid.contents import adversarial_files
from lpaa.bench.grid.store import Store
from lpaa.data.files import file_hash, key_of, write_atomically
from lpaa.errors import InputError

if TYPE_CHECKING:
    from lpaa.bench.report.results import Results


def report(folder: str | Path) -> Path:
    """Rebuild the tables and the page of a bench or an audit, finished or not. Return the page."""
    store = Store(folder)
    if store.grid() is None:
        raise InputError(f"{folder} is not the --out of an `lpaa bench` or `lpaa audit`.")
    write_results(store, always=True)
    return Path(folder).expanduser() / "report.html"


def write_results(store: Store, *, always: bool = False) -> None:
    # Under a lock, so that the last shard to finish is also the last to write.
    with store.locked("results"):
        stored = sorted(
            f"{path.parent.name}/{path.name}" for path in store.path.glob("scores/*/[!.]*")
        )
        key = key_of(lpaa.__version__, file_hash(store.path / "grid.json"), stored)
        written = store.memo.recall("results") or {}
        images = _key_of_images(store)
        is_current = (written.get("key"), written.get("images")) == (key, images) and all(
            (store.path / name).is_file() and file_hash(store.path / name) == digest
            for name, digest in written["files"].items()
        )
        if always or not is_current:
            from lpaa.bench.report.results import Results

            results = Results(store)
            if written.get("key") == key and results.share_done < written["share_done"]:
                raise InputError(
                    f"Images that the results in {store.path} rest on have gone, so the results "
                    "are left as they are. Restore the images, or run the command again."
                )
            texts = _texts(results)
            for name, text in texts.items():
                write_atomically(store.path / name, text.encode(errors="replace"))
            store.memo.note(
                "results",
                {
                    "key": key,
                    "images": images,
                    "share_done": results.share_done,
                    "files": {n: file_hash(store.path / n) for n in texts},
                },
            )
        store.memo.save()


def _key_of_images(store: Store) -> str:
    grid = store.grid() or {}
    made = (adversarial_files(store, grid, each).values() for each in grid["sets"])
    return key_of([[key for _, key in files] for files in made])


def _texts(results: "Results") -> dict[str, str]:
    from lpaa.bench.report import audit, formats, page, tables

    if "audit" in results.grid:
        return audit.audit_texts(results) | {
            "results.csv": formats.csv(results.tidy()),
            "outcomes.csv": formats.csv(results.outcomes()),
        }
    shown = [*tables.target_tables(results), tables.comparison_table(results)]
    title, notes = results.grid["title"] or "Transfer results", tables.notes(results)
    notice = [*filter(None, [tables.partial_notice(results)])]
    return {
        "results.csv": formats.csv(results.tidy()),
        "means.csv": formats.csv(results.means()),
        "outcomes.csv": formats.csv(results.outcomes()),
        "results.md": formats.markdown(title, shown, notice + notes),
        "results.tex": formats.latex(title, shown, notice + notes),
        "report.html": page.bench_page(results, title, shown, notes),
    }
