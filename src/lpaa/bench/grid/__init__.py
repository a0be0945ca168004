"""A suite, cut into work units that are done once each, on one machine or many."""
