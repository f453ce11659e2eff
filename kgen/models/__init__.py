"""From a Hugging Face model's config.json to the kernels that the model runs."""
