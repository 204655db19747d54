"""The licences of pretrained weights, where they are known without asking the Hub."""

from univ_ray.models.spec import NetworkSpec

_BY_PREFIX = dict.fromkeys(
    ("transformers/facebook/dinov2-", "transformers/google/siglip"), "apache-2.0"
)


def find_licence(spec: NetworkSpec) -> str | None:
    """Return the licence of the weights that a network started from, as the Hub names it."""
    library, _, name = spec.backbone.partition("/")
    if library == "timm" and not spec.config:  # With a config, it is a user's own checkpoint.
        import timm

        settings = timm.get_pretrained_cfg(name, allow_unregistered=True)
        return settings.license if settings else None
    known = (licence for start, licence in _BY_PREFIX.items() if spec.backbone.startswith(start))
    return next(known, None)


def describe_licence(spec: NetworkSpec) -> str:
    return find_licence(spec) or "see its own page"
