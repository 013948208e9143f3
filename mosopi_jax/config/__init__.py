"""Configuration: overrides by path, value parsing, imports of custom code and host limits."""
