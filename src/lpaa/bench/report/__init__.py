"""Tables and pages, from what a grid has stored. They need no model."""
