"""The contract between compiler and chip: configuration, encodings, arithmetic, assembly and binaries."""
