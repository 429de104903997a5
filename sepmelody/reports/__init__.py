"""Tables, figures and HTML pages that compare the settings of a sweep."""
