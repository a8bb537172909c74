AMD EPYC (family 25, model 1), 2 cores:
  flux:
    perf/per_device_tokens_per_sec: {value: 3110.5, better: higher, threshold: 0.15}
    temp_bytes: {value: 209990000.0, better: lower, threshold: 0.05}
