"""The `analyze` job: `muldip`, and whether its networks' filters differ more than two seeds'."""

from dataclasses import replace

from univ_ray.data.catalogue import Catalogue
from univ_ray.jobs.comparison import Comparison
from univ_ray.muldip import job as muldip
from univ_ray.muldip.builder import Builder
from univ_ray.muldip.filter_report import Analysed, filter_section
from univ_ray.muldip.filter_stage import Analysis
from univ_ray.muldip.settings import AnalyzeSettings
from univ_ray.muldip.source import Source
from univ_ray.report.findings import Section
from univ_ray.runtime.stages import in_dependency_order
from univ_ray.training.stage import Train


def plan(settings: AnalyzeSettings, catalogue: Catalogue) -> Comparison:
    comparison = muldip.plan(settings, catalogue)
    builder = Builder(Source(settings, catalogue), settings.every_seed[0])
    reference, control = builder.reference(), builder.reference(replica=1)
    used = (network for method in comparison.methods for network in method.models[0].networks)
    analyses = [
        Analysis(network, reference, builder.source.data, settings.analysed_images)
        for network in in_dependency_order([control, *used])
        if isinstance(network, Train) and network.reads_pixels and network.key != reference.key
    ]

    def sections() -> list[Section]:
        names = ["second seed (control)", *(stage.label for stage in analyses[1:])]
        analysed = [Analysed(n, s.result, s.arrays()) for n, s in zip(names, analyses, strict=True)]
        return [filter_section(analysed), *comparison.sections()]

    return replace(comparison, more_stages=analyses, sections=sections)
