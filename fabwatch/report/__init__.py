"""Reports: from documents to JSON, and from JSON to text, CSV and HTML. It does no I/O."""
