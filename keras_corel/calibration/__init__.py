"""Temperature scaling, rejection thresholds and conformal quantiles."""
