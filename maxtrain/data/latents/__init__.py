"""Encoded pictures and clips with their captions: what a diffusion model trains on.

sizes, buckets   the sizes that the keys ask for, and those that files of other shapes get
format           the row that the objective reads
dataset          what every kind of data offers: `synthetic`, `tfrecords` (with `tensors`) and `cache`
originals        pictures and clips that are not yet encoded: from a `folder`, or from `tables`
pixels           decoding those
order, batches   which examples a step gets, and each host's rows of them
position         where a resumed run goes on

`maxtrain/diffusion/datasets.py` chooses among the kinds, since some of them need the encoders.
"""
