"""Image files and their labels: a folder per class, or a table of labels."""
