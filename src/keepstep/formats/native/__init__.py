"""keepstep's own format: a manifest, and safetensors files that it checksums."""
