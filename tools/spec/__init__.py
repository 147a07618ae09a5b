"""`make spec`: writes the JSON Schema and the conformance files in spec/."""
