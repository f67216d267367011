"""Programs and their data: the cubic, and networks that a job file defines."""
