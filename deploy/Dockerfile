# The image of rayjob.yaml, which has the commands.
FROM rayproject/ray:2.61.0-py311
# GKE mounts the GPU's driver here, and leaves it to the image to look there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
COPY dist/ /home/ray/wheels/
# The image's own pandas may have been built for NumPy 1.
RUN pip install --no-cache-dir --upgrade 'ray[data,default,train]==2.61.0' 'tensorflow[and-cuda]==2.22.0' \
    keras==3.16.0 /home/ray/wheels/raydist-0.2.0-py3-none-any.whl scikit-learn pandas
COPY jobs/ /home/ray/jobs/
