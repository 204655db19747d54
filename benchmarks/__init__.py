"""Each benchmark prints figures that were measured side by side. Run them on an idle machine."""
