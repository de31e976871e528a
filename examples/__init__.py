"""A package, so that it wins over the `examples` that Opacus installs."""
