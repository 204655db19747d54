"""The usual names of folders, tables and columns."""

import re
from collections.abc import Collection

from univ_ray.data.images import IMAGE_SUFFIXES

PATH_COLUMNS = (
    *("path", "filepath", "imagepath", "imgpath", "filename", "file"),
    *("image", "img", "imagename", "imagefile", "imageid", "id", "dataimage"),
)
SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
_STORAGE = (
    "batch|camera|cam|part|shard|chunk|folder|dir|disk|site|day|session|set|upload|vol|volume|roll|"
    "task|patient|study|video|images?|imgs?|jpegimages|photos|pictures|files|data|raw|rgb|originals?"
)
_DATE = r"(19|20)\d\d([-_. ]?[01]\d){0,1}([-_. ]?[0-3]\d)?"
_PARTS = r".*[-_ ](part|batch|shard|chunk)[-_ ]?\d+"
_VIEWS = "front|back|side|top|bottom|left|right|indoors?|outdoors?|night|augmented|resized"
_SUBJECTS = (
    "patient|subject|participant|person|user|donor|case|animal|mouse|rat|specimen|lesion|slide|"
    "video|clip"
)
_KINDS = (
    "batch|lot|part|set|site|day|session|cam|camera|source|type|kind|subtype|variant|variety|breed|"
    "style|class|grade|fold|split|train|val|test|aug|rot|version|v"
)


def _compile(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


# A folder that says where or when images were kept, and not what they show.
STORAGE = _compile(rf"({_STORAGE})([-_ ]?\d+|[-_ ][a-z])?|{_PARTS}|{_DATE}")
PART_OF_CLASS = _compile(rf"{STORAGE.pattern}|{_VIEWS}")
IMAGES = _compile("images?|imgs?|jpegimages")
MASKS = _compile(
    r"masks?|labels?|annotations?|segmentation\w*|ground[-_ ]?truths?|gt|thumb(nail)?s|depths?"
)
FIGURES = _compile(
    "docs?|documentation|fig(ure)?s?|assets?|static|media|resources|screenshots?|plots?|examples?|"
    "demos?|notebooks?|results?|outputs?|paper|reports?|readme.*"
)
UNLABELLED = _compile(r"unlabell?ed.*|no[-_ ]label|unsorted|(\w+_)?pred(ict|ictions?)?")
PREDICTIONS = _compile(".*(submission|predict).*|preds?|results?|outputs?")
# A column that tells of something other than what an image shows.
NO_LABEL = _compile(
    r"k?fold|width|height|size|source|author|photographer|licen[cs]e|date\w*|time\w*|site|hospital|"
    r"remarks?|notes?|comments?|description|caption|unlabell?ed"
)
GROUP_COLUMN = _compile("(group|patient|subject|camera|video)(id)?")
GROUP_HEADER = _compile(
    "(group|patient|subject|cam(era)?|video|clip|lesion|case|study|slide|series|session|visit|scan|"
    r"batch|site|location|user)(?P<id>\w*id|name|n[or]|num(ber)?|code)?"
)
# The name of something that is pictured many times, as `P07` is, and the header above such names.
SUBJECT = _compile(
    rf"(.*[\W_])?(({_SUBJECTS})([-_ ]?\d+|[-_ ][a-z])|(p|pt|pat|sub|subj|vid)[-_ ]?\d+)"
)
SUBJECT_HEADER = _compile(
    rf"({_SUBJECTS}|study|series|scan|exam)((instance)?u?id|name|n[or]|num(ber)?|code)?"
)
# A name whose number tells a batch, a kind, a size, a date or a WordNet synset.
NUMBERED_KIND = _compile(
    rf"(.*[\W_])?(({_KINDS})[-_ ]?\d+|\d+(px|x\d*)|n\d{{8}})|(.*\D)?{_DATE}(\D.*)?"
)
# A word in a header, and a value, that tell how an image was taken or filed.
CIRCUMSTANCE_WORD = _compile(
    r"split|k?fold|width|height|size|bytes|resolution|date(time)?|time(stamp)?|year|month|day|hour"
)
CIRCUMSTANCE = _compile(
    rf"{STORAGE.pattern}|(fold|split|case|subject)[-_ ]?\d+|\d\d+ ?x ?\d\d+|[\d.]+ ?[km]b|"
    r"\d{1,4}([-/.:]\d{1,4}){2}([ T]\d.*)?"
)
PROSE = _compile("(read[-_ ]?me|licen[cs]e|notice|citation|changelog).*")
COUNTER = _compile("epochs?|(global)?steps?|iter(ation)?s?|trials?|seed")  # in a log


def split_words(header: str) -> list[str]:
    return [word.casefold() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", header)]


def are_ids(names: Collection[str]) -> bool:
    """Return whether numbers tell the names apart, as in `case_017`, and not words: `017.Wren`."""
    numbered = [name for name in names if re.search(r"\d", name)]
    words = {tuple(re.findall(r"\b[A-Z]?[a-z]{3,}\b", n.replace("_", " "))) for n in numbered}
    return 2 * len(numbered) > len(names) and len(words) <= max(1, len(numbered) / 2)
