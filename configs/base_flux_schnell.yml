# FLUX.1-schnell, with MaxDiffusion's defaults. See docs/diffusion.md.
#   maxtrain generate base_flux_schnell.yml prompt="A red fox in the snow" output_file=fox.png
base_config: base_flux_dev.yml

model_name: flux-schnell
hf_model: black-forest-labs/FLUX.1-schnell

steps: 200
learning_rate: 4.0e-7
warmup_steps_fraction: 0.0
adam_weight_decay: 0.01
max_sequence_length: 256

num_inference_steps: 4
guidance_scale: 0.0
