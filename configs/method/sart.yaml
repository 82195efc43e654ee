name: sart
steps: ${method_default:sart}  # passes over the data; tuned on validation
relaxation: ${method_default:sart}  # null follows the noise; tuned on validation
