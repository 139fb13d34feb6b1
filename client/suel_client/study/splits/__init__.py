"""How the pooled table is divided among the sites: by columns or by rows."""
