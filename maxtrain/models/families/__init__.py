"""One file per `decoder_block`. Each defines `spec(config)`, and `HF`, its Hugging Face form."""
