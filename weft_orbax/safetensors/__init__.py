"""Reading and writing safetensors files, without the library or a framework."""
