"""llama.cpp's file format. Only `names` is light enough to import before a GGUF file has turned up."""
