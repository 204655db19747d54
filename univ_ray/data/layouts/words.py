"""What the names of folders, tables and columns tell, where their content leaves two readings."""

import re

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
_VIEWS = "front|back|side|top|bottom|left|right|indoors?|outdoors?|night|augmented|resized"


def _whole(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


# A folder that says where or when images were kept, and not what they show.
STORAGE = _whole(rf"({_STORAGE})([-_ ]?\d+|[-_ ][a-z])?|{_DATE}")
PART_OF_CLASS = _whole(rf"{STORAGE.pattern}|{_VIEWS}")
IMAGES = _whole("images?|imgs?|jpegimages")
MASKS = _whole(
    r"masks?|labels?|annotations?|segmentation\w*|ground[-_ ]?truths?|gt|thumb(nail)?s|depths?"
)
UNLABELLED = _whole(r"unlabell?ed.*|no[-_ ]label|unsorted|(\w+_)?pred(ict|ictions?)?")
GUESSES = _whole(".*(submission|predict).*|preds?|results?|outputs?")  # a model's, not labels
# A column that tells of something other than what an image shows.
NO_LABEL = _whole(
    r"k?fold|width|height|size|source|author|photographer|licen[cs]e|date\w*|time\w*|site|hospital|"
    r"remarks?|notes?|comments?|description|caption|unlabell?ed"
)
PROSE = _whole("(read[-_ ]?me|licen[cs]e|notice|citation|changelog).*")
COUNTER = _whole("epochs?|(global)?steps?|iter(ation)?s?|trials?|seed")  # in a log, never an image
