"""From a model's config.json to the manifest of the kernels that it runs."""
