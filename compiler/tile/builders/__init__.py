"""The schedules of each kernel family. Each builds a tile program."""
