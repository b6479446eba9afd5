"""Read image files and directories."""
