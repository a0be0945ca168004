"""Label layouts, image files and the run folder."""
