"""The built-in scenarios, one package for each system under test. `catalog` discovers them."""
