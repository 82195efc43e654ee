name: sart_tv
steps: ${method_default:sart_tv}  # passes over the data; tuned on validation
relaxation: ${method_default:sart_tv}  # null follows the noise; tuned on validation
tv_steps: ${method_default:sart_tv}  # after each pass
# each one's length, as a share of the pass's change; tuned on validation
tv_step: ${method_default:sart_tv}
smoothing: ${method_default:sart_tv}
momentum: ${method_default:sart_tv}
