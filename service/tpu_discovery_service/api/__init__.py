"""The Flask application: every route, and the rendering of every answer."""
