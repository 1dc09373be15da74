"""The kinds of file that a table comes in. Each gives its rows in parts of bounded size."""
