from pathlib import Path

import pytest

from lpaa.catalogue import CATALOGUES

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize("kind", CATALOGUES)
def test_the_docs_tables_are_the_registrys(kind):
    """If not, run `python -m benchmarks`."""
    page = (DOCS / f"{kind.replace('suites', 'bench')}.md").read_text(encoding="utf-8")

    for name, *cells in CATALOGUES[kind]().rows:
        assert f"| `{name}` | {' | '.join(cells)} |" in page
