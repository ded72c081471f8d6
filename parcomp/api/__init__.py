"""What `import parcomp` offers: options, loading, plans and programs."""
