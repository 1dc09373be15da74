"""Link health for GPU cluster fabrics."""
