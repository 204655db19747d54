"""The main job, and with it: do its networks learn other filters than a second seed does?"""

from __future__ import annotations

from dataclasses import replace

from univ_ray.data.catalogue import Catalogue
from univ_ray.pipelines import muldip
from univ_ray.pipelines.comparison import Comparison
from univ_ray.pipelines.source import Source
from univ_ray.pipelines.workshop import Workshop
from univ_ray.runtime.analysis import Analysis
from univ_ray.runtime.stages import with_needs
from univ_ray.runtime.train import Train
from univ_ray.settings import AnalyzeSettings
from univ_ray.tracking.filters import Analysed, filter_section
from univ_ray.tracking.findings import Section


def plan(settings: AnalyzeSettings, catalogue: Catalogue) -> Comparison:
    comparison = muldip.plan(settings, catalogue)
    shop = Workshop(Source(settings, catalogue), settings.every_seed[0])
    reference, control = shop.reference(), shop.reference(replica=1)
    used = (network for method in comparison.methods for network in method.models[0].networks)
    analyses = [
        Analysis(network, reference, shop.source.data, settings.analysed_images)
        for network in with_needs([control, *used])
        if isinstance(network, Train) and network.key != reference.key
    ]

    def sections() -> list[Section]:
        names = ["second seed (control)", *(stage.label for stage in analyses[1:])]
        found = [Analysed(n, s.result, s.arrays()) for n, s in zip(names, analyses, strict=True)]
        return [filter_section(found), *comparison.sections()]

    return replace(comparison, job="analyze", more_stages=analyses, sections=sections)
