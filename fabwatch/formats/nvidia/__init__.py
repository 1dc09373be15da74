"""What nvidia-smi prints about NVLink and PCIe."""
