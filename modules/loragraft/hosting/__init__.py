"""From a request to a changed model: read, plan, compress, mount, report."""
