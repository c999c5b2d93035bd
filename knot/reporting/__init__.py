"""Terminal output and HTML pages."""
