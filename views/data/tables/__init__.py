"""Tables: from a file to cells, from cells to numbers and categories, and from those to inputs."""
