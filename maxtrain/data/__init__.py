"""From the user's files to batches. `loader.py` is the entry, and the data passes through the rest in turn:

selection    which datasets the config names
readers/     files and catalogs, as blocks of records
formats      a record as a document, or as a row of arrays
shapes       a conversation, a pair or a prompt, found from a record's columns (and `messages`)
replies      which tokens of a conversation are its replies
conversations, preferences   the formats that are made of those
masks        which of a record's ids are targets
sources      one dataset, read through a format
order        shuffling, streams and mixtures
windows      reading ahead for the shuffle, once for all of a host's streams
tokenizers/  text as token ids
packing      documents laid out in rows
best_fit     conversations laid out in rows, whole
batches      each host's rows of every batch
estimate     how many batches there will be
survey       an example of the conversations, and how many do not fit
position     where a resumed run goes on
content      whether its data is still the same
"""
