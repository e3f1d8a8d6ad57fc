"""A collection and its inner state: creating, borrowing, finding and closing groups."""
