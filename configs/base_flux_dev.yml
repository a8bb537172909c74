# FLUX.1-dev, with MaxDiffusion's defaults. See docs/diffusion.md.
#   maxtrain train base_flux_dev.yml dataset_type=synthetic tiny=true
base_config: base.yml

# Weights that you name take the place of these two. hf_model="" gives fresh ones.
model_name: flux-dev
hf_model: black-forest-labs/FLUX.1-dev

steps: 1500
num_epoch: -1
per_device_batch_size: 1
weight_dtype: bfloat16
learning_rate: 1.0e-5
learning_rate_final_fraction: 1.0  # constant after the warm-up
adam_b2: 0.999
adam_weight_decay: 0.0
