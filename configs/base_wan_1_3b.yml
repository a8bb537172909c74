# WAN 2.1 1.3B, text to video, with MaxDiffusion's defaults. See docs/diffusion.md.
#   maxtrain train base_wan_1_3b.yml dataset_type=synthetic tiny=true
base_config: base.yml

# Weights that you name take the place of these two. hf_model="" gives fresh ones.
model_name: wan2.1-1.3b
hf_model: Wan-AI/Wan2.1-T2V-1.3B-Diffusers

height: 480
width: 832
num_frames: 81

steps: 1500
num_epoch: -1
per_device_batch_size: 1
weight_dtype: bfloat16
learning_rate: 1.0e-5
learning_rate_final_fraction: 1.0  # constant after the warm-up
adam_b2: 0.999
adam_weight_decay: 0.0
loss_weighting: bell

num_inference_steps: 30
guidance_scale: 5.0
