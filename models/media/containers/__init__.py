"""One module for each image format that needs more than Pillow's reader.

Pillow and its codecs refuse a whole file over metadata that is large or damaged. So they are given
the pixels alone. What bears on how an image looks, its orientation and its colour space, is then
put into `Image.info`, to be read by code that ignores whatever it cannot make sense of.
"""
