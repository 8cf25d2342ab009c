"""The schemes for any NVIDIA GPU from Ampere on."""
