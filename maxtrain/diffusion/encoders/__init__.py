"""The autoencoders and text encoders. They are never trained here."""
