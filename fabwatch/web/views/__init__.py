"""The data for the views of the page. Any release may change it."""
