# WAN 2.1 14B, text to video, with MaxDiffusion's defaults. See docs/diffusion.md.
#   maxtrain train base_wan_14b.yml dataset_type=synthetic dry_run=true
base_config: base_wan_1_3b.yml

model_name: wan2.1-14b
hf_model: Wan-AI/Wan2.1-T2V-14B-Diffusers
