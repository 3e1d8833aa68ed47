"""What the notebooks share. The site installs this package; native Jupyter finds it beside them."""
