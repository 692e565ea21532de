"""The only Unsloth, bitsandbytes and tensor code. Import nothing from transformers before `loader` has run."""
