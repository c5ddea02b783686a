"""keepstep's native format: a manifest, and safetensors files whose checksums it stores."""
