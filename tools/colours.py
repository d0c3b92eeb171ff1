"""Each colour has one meaning, in every picture and on both pages."""

LEFT = "#ffb000"
RIGHT = "#38bdf8"
MIDLINE = "#f472b6"
HEAD = "#a78bfa"
USABLE = "#22a447"
UNUSABLE = "#e5484d"
