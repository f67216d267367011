"""Programs and their data: the built-in one, and the models that job files define."""
